"""`moelora doctor`: is this installation ready to serve?"""
