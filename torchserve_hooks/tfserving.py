"""What `service_envelope=tfserving` loads. TorchServe takes only a class that is defined in this module."""

import envelopes


class TFServingEnvelope(envelopes.TFServingEnvelope):
    pass
