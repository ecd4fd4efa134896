"""What a plan means to its reader, as text and as a page. Nothing here imports torch."""
