"""What `service_envelope=sagemaker` loads. TorchServe takes only a class that is defined in this module."""

import envelopes


class SageMakerEnvelope(envelopes.SageMakerEnvelope):
    pass
