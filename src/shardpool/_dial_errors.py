"""What a server means when it turns a dial away: that it is full, or that the login is wrong.

A code decides wherever there is a telling one. libpq gives a failed dial none, and poolers give one
code for everything, so then the text is read, in each language that PostgreSQL speaks.
"""

import re

_FULL_STATE = "53300"
_FULL_MYSQL_CODES = 1040, 1203
_REFUSING_STATES = "0A", "22", "28", "3D", "3F", "42"  # the login, the database, a setting
_TELLING_STATES = "53", "57"  # resources; a shutdown or a start
_REFUSING_MYSQL_CODES = {
    *(1044, 1045, 1049, 1130, 1251, 1698, 1820, 1862, 2059, 2061),  # the login, the database
    *(3118, 3159, 3955, 4151),  # a locked account, TLS is required
    *(1064, 1115, 1142, 1146, 1193, 1227, 1231, 1232, 1273, 1298),  # a statement of the set-up
}


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_FULL = _any_of(
    r"too many (clients|connections)|connection slots are reserved",
    r"no more connections allowed|max_\w*(client|user)_conn",  # PgBouncer, MySQL
    r"max\w* (number of )?(client|connection)s?\b",  # Redis, hosted poolers
    r"zu viele Verbindungen|verbleibenden Verbindungen",
    r"demasiad[ao]s (clientes|conexiones)|conexiones restantes",
    r"trop de (clients|connexions)|connexions? restant",
    r"tropp[ei] (client|connessioni)|slot di connessione",
    r"för många (klienter|uppkopplingar|anslutningar)|anslutningsslottar",
    r"muit[ao]s (clientes|conexões)|zbyt wiel\w+ (klientów|połączeń)|çok fazla (istemci|bağlant)",
    r"много (клиентов|подключений)|багато (клієнтів|підключень)|слот[ыи] (подключений|підключень)",
    r"ბევრი (კლიენტ|კავშირ)|多すぎます|接続スロット|접속(자 )?수를 초과|연결 슬롯",
    r"太多的?客户|连接太多|保留的连接",
)
_REFUSED = _any_of(
    r"authentication (failed|requires|method)|no password|invalid (username-)?password|wrongpass",
    r"not permitted to log in|permission denied|access denied|does not exist|certificate",
    r"unknown database|no such (user|database)|(tenant|user) not found|does not support ssl",
    r"invalid .*(value|option|port)|unrecognized configuration",
    r"Authentifizierung für|existiert nicht|keine Berechtigung|Konfigurationsparam|ungültiger Wert",
    r"autentifi\w+ \w+ falló|no existe|no se le permite|denegado|parámetro",
    r"authentification .*échou|n'existe pas|pas autorisé|droit refusé|paramètre",
    r"autenticazione .*fallita|non esiste|non è consentito|permesso negato|parametro",
    r"autentisering misslyckades|(finns|existerar|tillåts) inte|rättighet saknas",
    r"okänd konfiguration|ogiltigt värde",
    r"autenticação .*falhou|não existe|autoryzacja .*nie powiod|nie istnieje|mevcut değil",
    r"проверку подлинности|не существует|запрещён|параметр|автентифікаці|не існує",
    r"не дозволений|відхилений|ავთენტიფიკაცია|არ არსებობს|უფლება არ|აკრძალულია|პარამეტრ",
    r"認証に失敗|存在しません|ログインが許可|アクセスが拒否|パラメータ",
    r"인증을 실패|(role\)|데이터베이스|권한) 없음|롤은 접속을|매개 변수",
    r"认证失败|不存在|不允许角色|权限不够|参数",
)
_HANDSHAKE_FAILED = _any_of(r"SSL (SYSCALL )?error|closed (the connection )?unexpectedly")
_NAMES = re.compile(r'"[^"]*"|»[^«]*«|«[^»]*»|(?<!\w)\'[^\']*\'|(?<=connecting to )\S+')


def is_full(error: BaseException) -> bool:
    """Whether the backend is at its limit of connections."""
    if sqlstate(error) == _FULL_STATE or _mysql_code(error) in _FULL_MYSQL_CODES:
        return True
    return bool(_FULL.search(str(error)))


def is_refusal(error: BaseException) -> bool:
    """Whether it is known that the same dial would fail again, until someone changes a setting."""
    if is_full(error):
        return False
    if (code := _mysql_code(error)) is not None:
        return code in _REFUSING_MYSQL_CODES or (code == 2026 and "certificate" in str(error))
    if (state := sqlstate(error) or "").startswith((*_REFUSING_STATES, *_TELLING_STATES)):
        return state.startswith(_REFUSING_STATES)
    # Names are left out, as a host may be called anything.
    text = _NAMES.sub("", " ".join(map(str, _fields(error).values() or error.args)))
    # libpq follows a failed TLS handshake with a plain attempt, which such a server turns away.
    lacks_entry = "pg_hba.conf" in text and not _HANDSHAKE_FAILED.search(text)
    return lacks_entry or bool(_REFUSED.search(text))


def sqlstate(error: BaseException) -> str | None:
    """The code of a PostgreSQL error, from psycopg 2 or 3, asyncpg or pg8000."""
    code = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
    code = code or _fields(error).get("C")
    return code if isinstance(code, str) else None


def _fields(error: BaseException) -> dict[str, object]:
    """pg8000 gives those of the server's message."""
    return error.args[0] if error.args and isinstance(error.args[0], dict) else {}


def _mysql_code(error: BaseException) -> int | None:
    code = error.args[0] if error.args and not isinstance(error, OSError) else None
    return code if isinstance(code, int) and 1000 <= code < 5000 else None
