from django.apps import AppConfig


class BullworkConfig(AppConfig):
    name = "bullwork.integrations.django"
    label = "bullwork"
