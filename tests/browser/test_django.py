"""The dashboard among a Django project's URLs, under WSGI."""

from playwright.sync_api import expect

from tests.integrations.django_support import SHOP, Project
from tests.integrations.test_django_dashboard import STRICT, USERS


def test_a_staff_user_signs_in_and_pauses_a_queue(page, tmp_path):
    shop = Project(SHOP, tmp_path, "5.2", STRICT)
    shop.script(f"{USERS}\nfrom shop.tasks import confirm_order\nconfirm_order.delay(7)")
    with shop.served("WSGI", "--threads=8") as url:
        page.goto(f"{url}/jobs/")
        page.get_by_label("Username").fill("staff")
        page.get_by_label("Password").fill("secret")
        page.get_by_role("button", name="Log in").click()
        page.wait_for_url(f"{url}/jobs/**")
        page.goto(f"{url}/jobs/#/jobs?queue=default&state=pending")
        expect(page.locator("main")).to_contain_text("confirm_order")
        page.get_by_role("button", name="Pause queue").click()
        expect(page.get_by_role("button", name="Resume queue")).to_be_visible()
        page.goto(f"{url}/jobs/#/events")
        expect(page.locator("main h1")).to_contain_text("live")
