"""Code that runs outside the host: in the user's interpreter, or as a sandbox's parent process.

It needs only Python 3.9 and ipykernel, and is loaded by path (see `__main__`).
"""
