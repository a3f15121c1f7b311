"""`moelora tune`: search kernel settings ahead of serving, store them, and look them up."""
