"""`bullwork worker`: a small parent process, and the worker processes that it looks after.

The parent never imports the user's app, so nothing that a handler does can stop it. Each child imports this
package too, so nothing is imported here.
"""
