"""Events on disk: their words, their segments and their checksums."""
