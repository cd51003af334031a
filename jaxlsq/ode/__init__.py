"""Ordinary differential equations, and the sensitivities of their solutions."""
