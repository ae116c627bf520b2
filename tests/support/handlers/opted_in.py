import envelopes


class Doubler:
    def initialize(self, context):
        self.factor = 2

    def handle(self, rows, context):
        return [[self.factor * value for value in row["data"]] for row in rows]


handle = envelopes.wrap(Doubler)
