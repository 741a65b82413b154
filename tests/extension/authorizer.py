from jupyter_server.auth import Authorizer


class HeaderAuthorizer(Authorizer):
    """Denies the actions in the `Without` header, so that one server serves every test."""

    def is_authorized(self, handler, user, action, resource):
        return f"{action}:{resource}" not in handler.request.headers.get("Without", "")
