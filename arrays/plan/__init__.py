"""Turns an operation into a script of instructions for each device. Nothing here runs one."""
