"""Small utilities: files, the disk cache, progress and undoing. Nothing here imports torch."""
