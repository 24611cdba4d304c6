"""`bullwork worker`: a small parent process, and the worker processes that it looks after.

The parent never imports the user's app, so nothing that a handler does can stop it. This file imports
nothing, because each child imports it too and should not load the parent's modules.
"""
