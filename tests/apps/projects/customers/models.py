from django_tenants.models import DomainMixin, TenantMixin


class Customer(TenantMixin):
    pass


class Domain(DomainMixin):
    pass


def sign_up(name):
    customer = Customer.objects.create(schema_name=name)
    Domain.objects.create(tenant=customer, domain=f"{name}.test")
