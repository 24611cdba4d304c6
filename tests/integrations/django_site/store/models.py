from django.db import models

from bullwork.integrations.django import task


class Note(models.Model):
    text = models.TextField(unique=True)


@task
def count_notes() -> int:
    return Note.objects.count()
