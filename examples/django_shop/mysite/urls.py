from django.contrib import admin
from django.urls import path
from shop import views

from bullwork.integrations.django import dashboard_urls

urlpatterns = [
    path("orders/", views.place_order),
    path("jobs/", dashboard_urls()),
    path("admin/", admin.site.urls),
]
