"""A redelivery's memory does not grow with its records. `make bench` measures 100,000."""

from benchmarks.redelivery import measure_redelivery
from resilient_stream_tools.testing.consumer_config import ConsumerConfig


def test_four_times_the_records_need_about_the_same_memory(template):
    # With small pages and batches of large records, the smaller run already fills the buffers that hold records.
    settings = ConsumerConfig(template, "Every", None).replay._replace(records_per_second=10)
    image = {"text": {"S": 50_000 * "x"}}

    small, large = (measure_redelivery(settings, count, image, page_size=10).peak_bytes for count in (50, 200))

    assert large < 1.5 * small
