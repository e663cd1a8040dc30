"""Cases that run on another pool and on ours, each with the outcome that both must give."""


class Cases(dict):
    """By name, each case and its outcome."""

    def gives(self, expected):
        def register(case):
            self[case.__name__] = case, expected
            return case

        return register
