"""What `service_envelope=auto` loads. TorchServe takes only a class that is defined in this module."""

import envelopes


class AutoEnvelope(envelopes.AutoEnvelope):
    pass
