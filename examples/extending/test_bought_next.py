from bought_next import BoughtNext

from recs.testing import ScorerContract


class TestBoughtNext(ScorerContract):
    scorer = BoughtNext()
