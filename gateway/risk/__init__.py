"""The rules. Pure: values in, values out, no I/O and no clock."""
