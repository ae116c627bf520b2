import os

from hypothesis import HealthCheck, settings

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=5000)
settings.load_profile("quick")
