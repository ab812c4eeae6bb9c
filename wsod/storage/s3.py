"""s3fs, configured to retry server errors. fsspec imports this module on first use."""

from aiohttp import ClientPayloadError
from botocore.exceptions import ClientError
from s3fs import S3FileSystem, add_retryable_error, set_custom_error_handler

__all__ = ["S3FileSystem"]

add_retryable_error(ClientPayloadError)
set_custom_error_handler(
    lambda error: (
        isinstance(error, ClientError)
        and error.response["ResponseMetadata"]["HTTPStatusCode"] >= 500
    )
)
# Over a minute in total: a restarting server responds with status 5xx or a truncated body.
S3FileSystem.retries = 13
