import unittest

import prices


class TestPrices(unittest.TestCase):
    def test_a_discount_is_taken_off(self):
        self.assertEqual(prices.discounted(1000, 20), 800)
