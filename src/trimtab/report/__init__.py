"""One HTML page about one run or about several."""
