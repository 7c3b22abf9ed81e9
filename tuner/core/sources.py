"""What stands in place of a file's name, for the parts of a search that are given in Python."""

DICT = "<dict>"  # a search that is given as a dict
IN_MEMORY = "<memory>"  # a task that is given as a class or a function itself
