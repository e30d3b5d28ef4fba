"""Every default of the construct."""

from aws_cdk import Duration, RemovalPolicy
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_logs as logs

from resilient_stream_runtime.settings import DEFAULT_MAX_BLOCKING_SECONDS, ReplaySettings

# The function that is created from `code`.
RUNTIME = lambda_.Runtime.PYTHON_3_14
ARCHITECTURE = lambda_.Architecture.ARM_64
TIMEOUT = Duration.seconds(60)
MEMORY_SIZE = 512

# The mapping.
STARTING_POSITION = lambda_.StartingPosition.TRIM_HORIZON
MAX_RECORD_AGE = Duration.hours(20)
MAX_BLOCKING_TIME = Duration.seconds(DEFAULT_MAX_BLOCKING_SECONDS)
BATCH_SIZE = 100
# The relay fails only if it can make no progress, and only after five minutes, so these attempts span eight hours.
RELAY_RETRY_ATTEMPTS = 100
FUNCTION_RETRY_ATTEMPTS = 5

# Replay and resync.
REPLAY_RECORDS_PER_SECOND: float = ReplaySettings._field_defaults["records_per_second"]
RESYNC_SEGMENTS = 8
RESYNC_CONCURRENCY = 4
RESYNC_ITEMS_PER_SECOND = 1000

# Stateful resources. They are deleted only if their first deployment fails, when they have no data.
REMOVAL_POLICY = RemovalPolicy.RETAIN_ON_UPDATE_OR_DELETE
LOG_RETENTION = logs.RetentionDays.THREE_MONTHS

# Alarms.
ITERATOR_AGE_WARNING_SECONDS = 600
ITERATOR_AGE_CRITICAL_SECONDS = 3600
OUTAGE_AGE_SECONDS = 600
PAUSE_AGE_SECONDS = 3600
FAILED_RECORDS_THRESHOLD = 1
BACKLOG_THRESHOLD = 1
BACKLOG_AGE_THRESHOLD = Duration.hours(1)
QUEUE_AGE_THRESHOLD = Duration.minutes(15)
