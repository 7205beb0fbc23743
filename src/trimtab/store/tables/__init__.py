"""Tables as people save them, read into columns of numbers and times."""
