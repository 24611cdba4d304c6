from django.core import mail
from django.test import TestCase

from bullwork.integrations.django import get_app
from bullwork.testing import Sandbox
from shop.models import Order
from shop.tasks import confirm_order


class OrderTests(TestCase):
    def setUp(self):
        self.sandbox = self.enterContext(Sandbox(get_app()))

    def order(self, quantity):
        return self.client.post("/orders/", {"email": "ada@example.com", "product": "teapot", "quantity": quantity})

    def test_an_order_is_confirmed(self):
        order = self.order(2).json()["order"]
        self.sandbox.assert_enqueued_once(confirm_order, order)
        self.sandbox.drain()
        self.assertEqual([message.to for message in mail.outbox], [["ada@example.com"]])
        self.assertIsNotNone(Order.objects.get().confirmed_at)

    def test_a_refused_order_leaves_no_job(self):
        self.assertEqual(self.order(4).status_code, 409)
        self.assertFalse(Order.objects.exists())
        self.sandbox.assert_not_enqueued(confirm_order)
