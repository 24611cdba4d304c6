from django.db import transaction
from django.db.models import F
from django.forms import modelform_factory
from django.http import JsonResponse
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_POST

from shop.models import Order, Product
from shop.tasks import confirm_order

OrderForm = modelform_factory(Order, fields=["email", "product", "quantity"])


class OutOfStock(Exception):
    pass


@csrf_exempt  # It uses no session, and is meant for curl.
@require_POST
def place_order(request):
    form = OrderForm(request.POST)
    if not form.is_valid():
        return JsonResponse({"errors": form.errors}, status=400)
    try:
        with transaction.atomic():
            order = form.save()
            job = confirm_order.delay(order.pk)
            take_from_stock(order)
    except OutOfStock:
        # The order has been rolled back, and its job with it.
        return JsonResponse({"errors": {"quantity": ["We do not have that many."]}}, status=409)
    return JsonResponse({"order": order.pk, "job": job.id}, status=201)


def take_from_stock(order):
    in_stock = Product.objects.filter(pk=order.product_id, stock__gte=order.quantity)
    if not in_stock.update(stock=F("stock") - order.quantity):
        raise OutOfStock
