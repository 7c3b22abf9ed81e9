"""Starts or joins Ray, and notices when it has gone."""
