"""`Plan`, its file format, and its summary and report. Nothing here imports torch."""
