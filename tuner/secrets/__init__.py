"""Keeps secrets where they were given.

`rules` alone knows what is secret. A search's secrets become `placeholders` as it is loaded, so the rest of tuner never
holds one, and get their values back only where the user's code is called. Text that comes from that code goes through
`redaction`. This package imports little, since `relay` runs beside each worker.
"""
