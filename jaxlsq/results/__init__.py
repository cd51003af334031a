"""Result types, summaries and plots."""
