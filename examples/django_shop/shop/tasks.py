from django.core.mail import send_mail
from django.utils import timezone

from bullwork.integrations.django import task
from shop.models import Order


@task(retries=5, retry_on=OSError, time_limit=60)
def confirm_order(order_id: int) -> None:
    order = Order.objects.get(pk=order_id)
    # A job can run again if its worker dies.
    if order.confirmed_at is None:
        text = f"Thank you for ordering {order.quantity} of our {order.product_id}s."
        send_mail(f"Order {order.pk}", text, "shop@example.com", [order.email])
        order.confirmed_at = timezone.now()
        order.save(update_fields=["confirmed_at"])
