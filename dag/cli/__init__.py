"""The `tensorwire` command.

It is installed as `tensorwire.cli`, outside `tensorwire.dag`, so that starting it imports neither
Ray nor the C core: a program may set Ray's variables before it imports Ray itself, and the doctor
must work where either is broken. So these files reach the rest only inside functions.

`tensorwire.dag` uses import_hook.py, so this file imports nothing.
"""
