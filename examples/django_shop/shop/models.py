from django.db import models


class Product(models.Model):
    name = models.SlugField(primary_key=True)
    stock = models.PositiveIntegerField()


class Order(models.Model):
    email = models.EmailField()
    product = models.ForeignKey(Product, models.PROTECT)
    quantity = models.PositiveSmallIntegerField()
    confirmed_at = models.DateTimeField(null=True)
