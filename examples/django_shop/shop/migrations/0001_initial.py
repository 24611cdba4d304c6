from django.db import migrations, models


def stock_the_shelves(apps, schema_editor):
    apps.get_model("shop", "Product").objects.create(name="teapot", stock=3)


class Migration(migrations.Migration):
    initial = True
    operations = (
        migrations.CreateModel(
            "Product",
            [("name", models.SlugField(primary_key=True, serialize=False)), ("stock", models.PositiveIntegerField())],
        ),
        migrations.CreateModel(
            "Order",
            [
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("email", models.EmailField(max_length=254)),
                ("product", models.ForeignKey("shop.Product", models.PROTECT)),
                ("quantity", models.PositiveSmallIntegerField()),
                ("confirmed_at", models.DateTimeField(null=True)),
            ],
        ),
        migrations.RunPython(stock_the_shelves, migrations.RunPython.noop),
    )
