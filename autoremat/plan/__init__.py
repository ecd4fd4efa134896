"""A plan as its reader gets it: figures, a file, a summary and a page. No torch is imported."""
