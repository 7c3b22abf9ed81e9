from tuner.record.formats.secrets import secrets_in_ledger as old_secrets_of  # noqa: F401
