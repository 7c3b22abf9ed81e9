"""Which saved files a run keeps."""
