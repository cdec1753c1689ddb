"""A finished recording: its options, its plans, and how a call's result is rebuilt."""
