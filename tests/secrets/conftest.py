from tests.record.conftest import s3, s3_endpoint  # noqa: F401
