"""What `service_envelope=oip` loads. TorchServe takes only a class that is defined in this module."""

import envelopes


class OipEnvelope(envelopes.OipEnvelope):
    pass
