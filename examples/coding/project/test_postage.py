import unittest

import postage


class TestPostage(unittest.TestCase):
    def test_the_rest_gets_a_parcel_too(self):
        self.assertEqual(postage.parcels(7, 3), 3)
