import unittest

import stock


class TestStock(unittest.TestCase):
    def test_the_last_item_can_be_shipped(self):
        self.assertTrue(stock.can_ship(3, 3))
