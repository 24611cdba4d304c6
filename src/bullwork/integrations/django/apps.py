from django.apps import AppConfig

from bullwork.integrations.django.app import follow_settings


class BullworkConfig(AppConfig):
    name = "bullwork.integrations.django"
    label = "bullwork"

    def ready(self) -> None:
        follow_settings()
