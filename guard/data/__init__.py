"""Reading users' files and public data sets."""
