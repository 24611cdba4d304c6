from django.http import HttpResponse
from django.urls import path
from shop.tasks import add

urlpatterns = [path("add/", lambda request: HttpResponse(add.enqueue(2, 3).id))]
