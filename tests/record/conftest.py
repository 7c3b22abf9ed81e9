from tests.conftest import s3, s3_endpoint  # noqa: F401
