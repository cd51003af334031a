"""Scheduling of many fits: tiles, chunks, stragglers and devices."""
