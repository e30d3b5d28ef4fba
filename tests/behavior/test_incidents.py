"""The incidents of `make bench`, at small sizes: bounded delay, recovery time and cost, in order and with no loss."""

import pytest

from benchmarks.incidents.cases import CASE_BUILDERS, build_case
from benchmarks.incidents.comparison import Comparison
from benchmarks.incidents.deployments import synthesize_deployment
from benchmarks.incidents.incident import Configuration
from benchmarks.incidents.simulation import Deployment
from benchmarks.incidents.sink import HANDLER_FACTORIES

SEED = 1
# The consumers in the `template` fixture. Any other configuration is synthesized, which starts the CDK.
CONSUMER_NAMES = {Configuration(): "Every", Configuration(has_sort_key=True): "Outbox"}
# docs/benchmarks.md gives the figure and the reason for each. Order and completeness are still checked.
KNOWN_MISSES = {("rate-limit-300-window", "throwing"), *(("account-limit", kind) for kind in HANDLER_FACTORIES)}


def build_parameter(name):
    case = build_case(name, SEED, is_small=True)
    return pytest.param(
        name, case, id=name, marks=[] if case.incident.configuration in CONSUMER_NAMES else [pytest.mark.slow]
    )


@pytest.mark.parametrize("handler_kind", HANDLER_FACTORIES)
@pytest.mark.parametrize(("case_name", "case"), [build_parameter(name) for name in CASE_BUILDERS])
def test_an_incident_stays_within_its_limits(template, case_name, case, handler_kind):
    configuration = case.incident.configuration
    name = CONSUMER_NAMES.get(configuration)
    deployment = Deployment(template, name) if name else synthesize_deployment(configuration)

    checks = Comparison(case, handler_kind, deployment).run_checks()

    assert checks
    missed_checks = [check for check in checks if check.is_missed]
    if (case_name, handler_kind) in KNOWN_MISSES and len(missed_checks) == 1:
        pytest.xfail(f"a known miss: {missed_checks[0]}")
    assert missed_checks == []
