"""Measure the redactor's recall on planted secrets, and what it changes in code and documentation."""

import argparse
import random
import string
import time
from collections import Counter
from pathlib import Path

from benchmarks.measure import print_row
from benchmarks.redaction_material import load_material
from distill_pipeline.core.redaction import Redactor

# Ways to write a secret that the rules were not built on. When a rule is added for one, replace it with a new one.
TEMPLATES = r"""
PINECONE_API_KEY="§"
export NEO4J_PASSWORD=§
static final String SMTP_PASS = "§";
let apiToken: string = '§';
$secret_key = "§";
self.client_secret = "§"
creds = dict(user="ada", pwd="§")
settings["auth"]["password"] = "§"
TWILIO_AUTH_TOKEN: §
  bindPassword: '§'
sasl.jaas.config=PlainLoginModule required username="ada" password="§";
db.pass = §
keyPassword "§"
DB_ROOT_PW=§
<ApiKey>§</ApiKey>
<login user="ada" password="§"/>
redis://:§@cache:6379/0
postgresql+psycopg://ada:§@db/shop
User ID=ada;Password=§;Host=db
https://example.org/hook?token=§
https://example.org/v2?apikey=§&format=json
curl --user ada:§ https://example.org
curl -H "Authorization: ApiKey §" https://example.org
curl -F "password=§" https://example.org
python train.py --hf_token §
java -Ddb.password=§ -jar app.jar
ansible-playbook site.yml -e vault_pass=§
mongosh --username ada --password §
twine upload -u ada -p § dist/*
npm config set _authToken §
git remote add origin https://ada:§@example.org/repo.git
echo § | sudo -S apt update
lftp -u ada,§ files.example.org
mc alias set store https://example.org ada §
CREATE LOGIN ada WITH PASSWORD = '§';
ftp.login("ada", "§")
pymongo.MongoClient(host, username="ada", password="§")
Fernet(b"§")
axios.get(url, {auth: {username: "ada", password: "§"}})
builder.withApiKey("§")
{"access_token": "§", "expires_in": 3600}
Proxy-Authorization: Basic §
x-goog-api-key: §
Cookie: PHPSESSID=§
Contraseña: §
*Password:* §
The API key is §
Use the passphrase "§" to unlock it.
Username: ada Password: §
Your one-time secret: §
""".strip().splitlines()
ALPHANUMERIC = string.ascii_letters + string.digits
SAMPLES_PER_TEMPLATE = 20


def generate_secrets(rng: random.Random) -> dict[str, str]:
    """Return one random secret of each kind, by the kind's description."""

    def generate(length: int) -> str:
        return "".join(rng.choices(ALPHANUMERIC, k=length))

    return {
        "32 letters and digits": generate(32),
        "A word with digits": f"{rng.choice(['Winter', 'mango', 'Rocket'])}{rng.randint(10, 9999)}",
        "9 lower-case letters": "".join(rng.choices(string.ascii_lowercase, k=9)),
        "12 characters, two of `/#?<:`": "".join(
            [generate(3), rng.choice("/#?<:"), generate(4), rng.choice("/#?<:"), generate(3)]
        ),
    }


def report_recall(is_verbose: bool) -> None:
    """Report the share of planted secrets of which neither the start nor the end survives."""
    rng, redactor, found_counts = random.Random(0), Redactor(), Counter()
    for template in TEMPLATES * SAMPLES_PER_TEMPLATE:
        for kind, secret in generate_secrets(rng).items():
            (redacted,) = redactor.redact([template.replace("§", secret)])
            is_found = all(redacted.count(part) <= template.count(part) for part in (secret[:3], secret[-3:]))
            found_counts[kind] += is_found
            if is_verbose and not is_found:
                print("missed:", redacted)
    for kind, found_count in found_counts.items():
        print_row(kind, f"{found_count / len(TEMPLATES) / SAMPLES_PER_TEMPLATE:.1%} found")


def report_changes(name: str, targets: list[str], is_verbose: bool) -> None:
    """Report what the redactor changes in `targets`, each of which is redacted as a row of its own."""
    start_time = time.process_time()
    batch = Redactor().create_batch()
    changed = [(target, redacted) for target in targets if (redacted := batch.redact(target)) != target]
    seconds = time.process_time() - start_time
    counts, megabytes = batch.replacement_counts, sum(map(len, targets)) / 1e6
    email_count, login_count = counts.pop("EMAIL", 0), counts.pop("USER", 0)
    print_row(
        f"{name}, {megabytes:.1f} MB",
        f"{len(changed)} of {len(targets):,} targets changed ({len(changed) / len(targets):.2%})",
        f"{counts.total()} secrets ({10 * counts.total() / megabytes:.1f} in 10 MB)",
        f"{email_count} addresses",
        f"{login_count} login names",
        f"{megabytes / seconds:.0f} MB/s",
    )
    for target, redacted in changed if is_verbose else []:
        for line in set(target.splitlines()) - set(redacted.splitlines()):
            print("changed:", line.strip()[:200])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="*", type=Path, help="directories of JSON logs that hold no secret")
    parser.add_argument("--verbose", action="store_true", help="print each miss and each changed line")
    options = parser.parse_args()
    report_recall(options.verbose)
    for name, targets in load_material(options.logs):
        report_changes(name, targets, options.verbose)


if __name__ == "__main__":
    main()
